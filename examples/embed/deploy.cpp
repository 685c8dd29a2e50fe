// Runs an engine with the runtime library, which has no importer and no builder.
//
// usage: deploy ENGINE.tempra
#include "ones.h"

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  run_on_ones(tempra::load(argv[1]));
} catch (const tempra::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
