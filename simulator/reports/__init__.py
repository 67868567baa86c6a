"""How results are shown: JUnit XML for CI servers, self-contained HTML pages, an inspection's tables, and progress."""
