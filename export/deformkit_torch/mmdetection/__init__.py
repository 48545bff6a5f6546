"""mmdetection's detectors, with the input and outputs that mmdeploy gives them."""
