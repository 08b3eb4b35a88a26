"""Running generated code in processes of its own. docs/guides/tasks.md says what is and is not contained."""
