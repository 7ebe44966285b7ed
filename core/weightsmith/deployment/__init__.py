"""What follows a conversion: starting a server on an output, and uploading it to the Hub."""
