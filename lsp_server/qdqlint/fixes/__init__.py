"""Which swaps to try, how each is spelled in the user's code, and whether it helped."""
