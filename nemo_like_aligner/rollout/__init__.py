"""Generation and scoring of the samples that online algorithms train on."""
