"""Atari games, preprocessed in the same way alone and in ALE's vector environment."""

import importlib.util
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import EnvSpec

from acmekit.envs.suites import import_optional, package_that_builds
from acmekit.envs.time_limits import check_time_limit
from acmekit.errors import UsageError

_FRAME_SKIP = 4
_FRAME_STACK = 4
_SCREEN_SIZE = 84
_MOST_NOOPS = 10_000
_NO_LIMIT = 2**31 - 1
# The vector form has other defaults than a single game, so an id must give these.
_NEEDED_SETTINGS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
_VECTOR_SETTINGS = _NEEDED_SETTINGS | {"continuous", "continuous_action_threshold"}


def register_games(name: str) -> None:
    """Imports ALE, which registers its games' ids, if this id may be one of them."""
    looks_like_atari = name.startswith("ALE/") or "NoFrameskip" in name
    is_unknown = "/" not in name and name not in gymnasium.registry
    if looks_like_atari or (is_unknown and importlib.util.find_spec("ale_py")):
        import_optional("ale_py", name)


def is_game(spec: EnvSpec) -> bool:
    """Whether this is an Atari game, under ALE's own id or one that a user registered."""
    return package_that_builds(spec) == "ale_py"


def is_ales_own(spec: EnvSpec) -> bool:
    """Whether ALE registered this id, as it does `ALE/Pong-v5`, `Pong-v4` and `PongNoFrameskip-v4`."""
    game = str(spec.kwargs.get("game")).replace("_", "")
    return is_game(spec) and spec.namespace in (None, "ALE") and spec.name.lower().removesuffix("noframeskip") == game


def _quieten(spec: EnvSpec) -> None:
    ale = import_optional("ale_py", spec.id)
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)


def make(spec: EnvSpec, arguments: dict[str, Any]) -> gymnasium.Env:
    """Builds a game whose observations are the last four grey frames, `[4, 84, 84]`, or with `obs_type="ram"` its RAM.

    It follows Machado et al. (2018): sticky actions in the v5 ids, no no-ops, and no end on a lost life. A step is
    four frames, unless the arguments give a `frameskip` above 1, and `max_episode_steps` counts steps. The older
    protocol, which Atari 100k keeps, has the arguments `noop_max` and `zero_discount_on_life_loss`.
    """
    _check_ranges(arguments)
    _quieten(spec)
    arguments = dict(arguments)
    limit = arguments.pop("max_episode_steps", spec.max_episode_steps)
    skip = _frame_skip(arguments.pop("frameskip", 1))
    noop_max = _noop_max(arguments.pop("noop_max", 0))
    watches_lives = arguments.pop("zero_discount_on_life_loss", False)
    observes_ram = (spec.kwargs | arguments).get("obs_type") == "ram"
    if type(watches_lives) is not bool:
        raise UsageError(f"zero_discount_on_life_loss is {watches_lives!r:.80}.\nGive true or false.")
    if observes_ram and noop_max:
        raise UsageError("no-op starts are part of the screen's preprocessing, which RAM lacks.\nGive noop_max=0.")
    game = gymnasium.make(
        spec, max_episode_steps=-1, disable_env_checker=True, frameskip=skip if observes_ram else 1, **arguments
    )
    if not observes_ram:
        import_optional("cv2", spec.id)
        game = gymnasium.wrappers.AtariPreprocessing(game, noop_max, frame_skip=skip, screen_size=_SCREEN_SIZE)
        game = gymnasium.wrappers.FrameStackObservation(game, _FRAME_STACK, padding_type="zero")
    if watches_lives:
        game = ZeroDiscountOnLifeLoss(game)
    return game if limit in (None, -1) else gymnasium.wrappers.TimeLimit(game, limit)


class ZeroDiscountOnLifeLoss(gymnasium.Wrapper):
    """Has the adapter give a discount of 0 to each step that loses a life.

    A learner's returns then end there, while the episode, and so the score, is still the whole game.
    """

    has_lost_life = False
    """Whether the latest step did."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        ale = self.get_wrapper_attr("ale")
        lives = ale.lives()
        result = self.env.step(action)
        self.has_lost_life = ale.lives() < lives
        return result


def _check_ranges(arguments: dict[str, Any]) -> None:
    """Refuses values that ALE would take in silence."""
    if (limit := arguments.get("max_episode_steps")) != -1:  # Gymnasium's way to say that there is none.
        check_time_limit(limit)
    stickiness = arguments.get("repeat_action_probability", 0)
    if not isinstance(stickiness, int | float) or not 0 <= stickiness <= 1:
        raise UsageError(f"repeat_action_probability is {stickiness!r:.80}.\nGive a number from 0 to 1.")


def _noop_max(given: object) -> int:
    if type(given) is not int or not 0 <= given <= _MOST_NOOPS:
        raise UsageError(f"noop_max is {given!r:.80}.\nGive a whole number of frames from 0 to {_MOST_NOOPS:,}.")
    return given


def _frame_skip(given: object) -> int:
    if type(given) is not int or given < 1:
        raise UsageError(
            f"frameskip is {given!r:.80}, but the preprocessing skips a fixed number of frames.\n"
            "Give one whole number, or build the game in a factory of your own."
        )
    return _FRAME_SKIP if given == 1 else given  # 1 is how Gymnasium's users make way for the preprocessing.


def make_vector(
    spec: EnvSpec, size: int, arguments: dict[str, Any], threads: int = 0
) -> gymnasium.vector.VectorEnv | None:
    """Builds `size` copies of a game in ALE's vector environment, which preprocesses like `make`, in C++.

    With 0 `threads`, ALE chooses. Returns None for settings that only single games take, such as `mode` or RAM.
    """
    _check_ranges(arguments)
    settings = {"max_episode_steps": spec.max_episode_steps, **spec.kwargs, "frameskip": 1, **arguments}
    skip = _frame_skip(settings.pop("frameskip"))
    noop_max = _noop_max(settings.pop("noop_max", 0))
    limit = settings.pop("max_episode_steps")
    observes_screen = settings.pop("obs_type", "rgb") in ("rgb", "grayscale")
    if not (observes_screen and _NEEDED_SETTINGS <= settings.keys() <= _VECTOR_SETTINGS) or spec.additional_wrappers:
        return None
    frames = settings["max_num_frames_per_episode"] or _NO_LIMIT
    settings["max_num_frames_per_episode"] = frames if limit in (None, -1) else min(frames, limit * skip)
    _quieten(spec)
    return import_optional("ale_py.vector_env", spec.id).AtariVectorEnv(
        num_envs=size,
        num_threads=threads,
        frameskip=skip,
        stack_num=_FRAME_STACK,
        img_height=_SCREEN_SIZE,
        img_width=_SCREEN_SIZE,
        noop_max=noop_max,
        reward_clipping=False,
        use_fire_reset=False,
        **settings,
    )
