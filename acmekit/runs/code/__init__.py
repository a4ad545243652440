"""The user's code behind a run.

sources      what a run records of a file, its copy in code/, and where the file is now
kept         imports that copy, so that a trained policy runs the code that trained it
scripts      loads one definition from a training script, without training again
fingerprint  a hash that tells whether two runs had the same code
imports      which of the user's modules a file imports
syntax       which statements of a file a definition depends on
"""
