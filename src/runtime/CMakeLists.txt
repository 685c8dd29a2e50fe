tempra_module(runtime
  SOURCES arena.cpp callee.cpp context.cpp copier.cpp engine.cpp executor.cpp lanes.cpp pipeline.cpp
          program.cpp request.cpp segment.cpp weights.cpp worker.cpp
  USES plan device calls)
