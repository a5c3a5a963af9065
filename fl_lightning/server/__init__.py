"""The server's state and its round. Of a client it knows a name, a size and what was uploaded."""
