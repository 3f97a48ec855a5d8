"""One run of a script: it hears what the script converts, has that measured, and publishes the report."""
