"""What the optimiser did to a function, as text and as a page."""

from tracer.reporting.report import Report, explain, report_on

__all__ = ["Report", "explain", "report_on"]
