"""One whole conversion: staging and resuming, writing the files, several processes, and the report."""
