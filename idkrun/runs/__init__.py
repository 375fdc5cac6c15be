"""The experiment framework: settings, task execution, the output directory and the report."""
