from acmekit.runs.channels import make_control_table  # noqa: F401
