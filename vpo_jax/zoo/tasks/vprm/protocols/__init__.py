"""The built-in risk-of-bias protocols, one TOML file each."""
