"""Telling whether two parts are the same: by their settings, their code and their traces."""
