"""Classical methods that the two papers compare against, fitted without gradients."""
