<?xml version="1.0" encoding="UTF-8"?>
<!-- Pins the jars. Each profile is one classpath; ../../Makefile does the compiling. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>io.orderlymq</groupId>
  <artifactId>drivers</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <properties>
    <rocketmq4>4.9.8</rocketmq4>
    <rocketmq5>5.5.1</rocketmq5>
  </properties>

  <dependencies>
    <dependency><groupId>com.google.code.gson</groupId><artifactId>gson</artifactId><version>2.15.0</version></dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin><artifactId>maven-dependency-plugin</artifactId><version>3.11.0</version></plugin>
    </plugins>
  </build>

  <profiles>
    <profile>
      <id>java4</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-client</artifactId><version>${rocketmq4}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-acl</artifactId><version>${rocketmq4}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>java5</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-client</artifactId><version>${rocketmq5}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>spring</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-spring-boot-starter</artifactId><version>2.3.6</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>stream</id>
      <dependencies>
        <dependency><groupId>com.alibaba.cloud</groupId><artifactId>spring-cloud-starter-stream-rocketmq</artifactId><version>2023.0.3.3</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>java-grpc</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-client-java</artifactId><version>5.2.2</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>mqadmin</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-tools</artifactId><version>${rocketmq5}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>apache</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-proxy</artifactId><version>${rocketmq5}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-namesrv</artifactId><version>${rocketmq5}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-broker</artifactId><version>${rocketmq5}</version></dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
