"""The tasks that come with the library, in a folder for each paper."""
