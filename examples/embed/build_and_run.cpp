// usage: build_and_run MODEL.onnx ENGINE.tempra
#include "ones.h"

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  tempra::build(argv[1]).save(argv[2]);
  run_on_ones(tempra::load(argv[2]));
} catch (const tempra::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
