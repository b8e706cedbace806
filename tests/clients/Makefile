# Downloads the stock clients and builds a driver on each. See README.md.

cache := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/orderlymq
out := $(abspath ../../target/clients)
jvm_drivers := java4 java5 spring stream java-grpc

.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all $(jvm_drivers) mqadmin apache go node

all: $(jvm_drivers) mqadmin go node
$(jvm_drivers): %: $(out)/%.jar
mqadmin apache: %: $(out)/%.classpath
go: $(out)/go/remoting $(out)/go/grpc $(out)/go/load
node: $(out)/node/driver.js

$(out)/%.classpath: drivers/java/pom.xml
	mvn --batch-mode --quiet --file $< --activate-profiles $* -Dmaven.repo.local=$(cache)/maven \
		dependency:build-classpath -Dmdep.outputFile=$@ -Dmdep.regenerateFile
	rm -f $(out)/$*.jsa

$(out)/java4.jar $(out)/java5.jar: drivers/java/RemotingDriver.java
$(out)/spring.jar: drivers/java/RemotingDriver.java drivers/java/SpringDriver.java
$(out)/stream.jar: drivers/java/StreamDriver.java
$(out)/java-grpc.jar: drivers/java/GrpcDriver.java

# The lints left out are about other people's jars.
$(out)/%.jar: drivers/java/Pipe.java $(out)/%.classpath
	javac --release 25 -proc:none -Xlint:all,-path,-classfile -Werror -d $(out)/$* -cp "$$(cat $(out)/$*.classpath)" \
		$(filter %.java,$^)
	jar --create --file $@ -C $(out)/$* .
	rm -rf $(out)/$* $(out)/$*.jsa

$(out)/go/%: $(wildcard drivers/go/go.* drivers/go/*/*.go)
	! gofmt -l drivers/go | grep .
	go -C drivers/go vet ./pipe ./$*
	go -C drivers/go build -buildvcs=false -o $@ ./$*

$(out)/node/package-lock.json: drivers/node/package.json drivers/node/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	npm --prefix $(@D) ci --loglevel=error --ignore-scripts --no-audit --no-fund

$(out)/node/driver.js: drivers/node/driver.js drivers/node/eslint.config.js $(out)/node/package-lock.json
	cp $(filter %.js,$^) $(@D)
	cd $(@D) && node_modules/.bin/eslint --max-warnings 0 .
