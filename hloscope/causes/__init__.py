"""From a timeline to findings: one file for each family of causes."""
