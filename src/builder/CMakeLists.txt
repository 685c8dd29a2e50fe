tempra_module(builder
  SOURCES builder.cpp choices.cpp close_calls.cpp constraints.cpp contest.cpp draft.cpp join.cpp
          json_file.cpp knowledge.cpp ladder.cpp layers.cpp lower.cpp optimize.cpp partition.cpp
          planner.cpp points.cpp record.cpp refit.cpp region.cpp rig.cpp timing_cache.cpp tuner.cpp
  USES passes runtime LIBRARIES nlohmann_json::nlohmann_json)
# nlohmann::json is slow to optimize fully, and gains little by it.
set_source_files_properties(constraints.cpp json_file.cpp record.cpp refit.cpp timing_cache.cpp
  PROPERTIES COMPILE_OPTIONS -O1)
