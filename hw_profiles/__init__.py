"""The shipped GPU profiles, one YAML file each."""
