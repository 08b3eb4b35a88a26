"""The tasks of the VPO paper."""
