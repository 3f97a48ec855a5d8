"""One run of a script: it is told what the script converts, has that measured, and publishes a report."""
