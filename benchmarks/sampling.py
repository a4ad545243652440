"""A prioritised sample of 256 and its priority update, beside other replay buffers. Run it on an idle machine."""

import statistics

from harness import make_parser, measure, print_head, print_row, python_for, spread

# Each process fills one buffer. On Reverb, acmekit's dataset and Acme's then read the same table.
WORK = [
    ("small", 100_000, ["acmekit-memory"]),
    ("small", 1_000_000, ["cpprb", "flashbax", "acmekit-memory", "acmekit"]),
    ("frames", 50_000, ["cpprb", "acmekit-memory", "acmekit"]),
]


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    print_head("Items", "Library", "µs, median (range)", "Speed over each peer", "Bytes per item")
    for kind, size, libraries in WORK:
        results = {}
        for library in libraries:
            results |= measure(python_for(library, arguments), "run_sampling.py", library, kind, size)
        medians = {library: statistics.median(result["microseconds"]) for library, result in results.items()}
        for library, result in results.items():
            peers = {"acmekit": ["acme"], "acmekit-memory": ["cpprb", "flashbax"]}.get(library, ())
            ratios = ", ".join(f"{medians[peer] / medians[library]:.2f}× {peer}" for peer in peers if peer in results)
            print_row(f"{size:,} {kind}", library, spread(result["microseconds"]), ratios, f"{result['bytes']:,.0f}")


if __name__ == "__main__":
    main()
