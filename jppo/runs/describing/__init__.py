"""Telling whether the parts that a resume is given are those that the run had."""
