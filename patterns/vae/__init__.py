"""The sampling and the losses of a variational autoencoder, with the layers around them."""
