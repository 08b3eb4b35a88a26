"""Reward diagnostics and reports."""
