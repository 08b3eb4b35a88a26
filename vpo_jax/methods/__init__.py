"""The methods, in a file for each paper. Those files import only public names, as a user's own would."""
