"""Running and judging: loading, engines, comparison, checked exports, inspection, golden vectors and reports."""
