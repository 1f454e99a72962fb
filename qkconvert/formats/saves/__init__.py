"""What a script saved with torch.save or torch.distributed.checkpoint, under whatever keys it chose."""
