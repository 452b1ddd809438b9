"""Part files, job state and the commit."""
