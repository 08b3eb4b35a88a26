"""Other people's suites as tasks. Each needs an extra, and imports its package only when it is used."""
