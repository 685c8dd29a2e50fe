#pragma once

#define TEMPRA_API __attribute__((visibility("default")))
