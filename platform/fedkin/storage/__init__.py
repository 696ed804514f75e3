"""What fedkin keeps on disk or in an object store: atomic files, packs, checkpoints and caches."""
