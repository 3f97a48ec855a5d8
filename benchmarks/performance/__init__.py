"""The table of docs/performance.md. Each module measures some of its rows."""
