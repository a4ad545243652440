# Settings by environment name or pattern. The first match is used.
none: {}
