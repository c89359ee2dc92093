"""Tells the regions that belong to a variational autoencoder. They run as `linear`'s do, under a name of their own."""
