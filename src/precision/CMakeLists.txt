tempra_module(precision
  SOURCES build.cpp calibration.cpp calibration_file.cpp recipe.cpp samples.cpp search.cpp speed.cpp
          workshop.cpp
  USES builder LIBRARIES nlohmann_json::nlohmann_json)
# nlohmann::json is slow to optimize fully, and gains little by it.
set_source_files_properties(calibration_file.cpp PROPERTIES COMPILE_OPTIONS -O1)
