"""Judges score pictures. Each is imported only when asked for, since most need torch."""
