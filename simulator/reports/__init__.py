"""Results as files: JUnit XML for CI servers, and self-contained HTML pages for people."""
