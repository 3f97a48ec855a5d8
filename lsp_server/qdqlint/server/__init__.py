"""The language server: one file for each LSP feature. Nothing else imports pygls or lsprotocol."""
