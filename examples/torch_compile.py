"""A PyTorch model on Tempra, in both ways. It writes classifier.pt."""

import torch

import tempra

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(3136, 10)
model = torch.nn.Sequential(*layers).eval().to(device)
images = torch.randn(8, 3, 16, 16, device=device)

with torch.no_grad():
    compiled = torch.compile(model, backend="tempra")
    print("difference:", (compiled(images) - model(images)).abs().max().item())

    shapes = {"input": "1x3x16x16:8x3x16x16:32x3x16x16"}
    torch.save(tempra.compile(model, images, shapes=shapes), "classifier.pt")
    loaded = torch.load("classifier.pt", weights_only=False)
    print("difference:", (loaded(images[:3]) - model(images[:3])).abs().max().item())
