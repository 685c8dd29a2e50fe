tempra_module(builder
  SOURCES builder.cpp close_calls.cpp draft.cpp join.cpp lower.cpp optimize.cpp partition.cpp
          ladder.cpp planner.cpp points.cpp
          region.cpp rig.cpp timing_cache.cpp tuner.cpp
  USES passes runtime LIBRARIES nlohmann_json::nlohmann_json)
# nlohmann::json takes far longer to optimize than it ever runs.
set_source_files_properties(timing_cache.cpp PROPERTIES COMPILE_OPTIONS -O0)
