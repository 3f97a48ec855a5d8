"""Runs on another machine: the launcher, and the paths and files on its side."""
