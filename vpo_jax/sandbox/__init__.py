"""Running generated code in processes of its own. docs/sandbox.md says what is and is not contained."""
