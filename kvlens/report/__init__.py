"""Runs as sentences, tables, figures and code, for the app and the command line alike."""
