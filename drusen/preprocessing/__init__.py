"""Field of view, illumination, quality, perceptual hash and registration of fundus images."""
