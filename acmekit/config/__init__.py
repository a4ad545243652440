"""Decides a run's settings, and writes them down.

`files` and `presets` give `layers` of settings, and `resolve` lays them over each other to make an `experiment`.
`recording` turns that into the run's record, and `resuming` compares the record with an earlier launch's.
"""
