"""The files of torch.save, read and written with no code run and no tensor held whole."""
