"""Draws a trace: its lines become records, the records charts, and the charts text or a page."""
