tempra_module(runtime
  SOURCES arena.cpp context.cpp engine.cpp executor.cpp program.cpp request.cpp segment.cpp
          weights.cpp
  USES plan device)
