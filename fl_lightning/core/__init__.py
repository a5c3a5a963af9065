"""Methods, what their hooks see, and the messages between server and clients."""
