"""The Reverb engine: all the code that touches Reverb or TensorFlow.

`client`, `reader`, `writer` and `side_tables` import them at once, so may be imported only after
`loading.load_reverb()`. The other modules load them on first use, and import safely where they are not installed.
"""
